"""Read SentEval's probing files, in which a line is a partition, a class, any further fields and a sentence."""

from trimtab.core.errors import BadInput
from trimtab.data.tables import LINE, read_table
from trimtab.data.tasks.example import Origin, TaskExample
from trimtab.data.tasks.spec import TaskFiles

_SPLITS = {"tr": "train", "va": "select", "te": "heldout"}


def read_senteval(file: TaskFiles) -> list[TaskExample]:
    """One file's examples, in the splits that it gives. They have no group yet."""
    if file.suffix != ".txt":
        raise BadInput(f"{file.name} is not a `.txt` file, as SentEval's are. Other tables go under `tasks.files`.")
    table = read_table(file)
    examples = []
    for number, line in zip(table.numbers, table.texts(LINE), strict=True):
        fields = [field.strip() for field in line.strip().split("\t")]
        if len(fields) < 3 or fields[0] not in _SPLITS or not fields[1]:
            raise BadInput(
                f"{file.name}, line {number} ({line[:60]!r}) is not in SentEval's format: `tr`, `va` or `te`, a class "
                "and a sentence, with tabs between them. Correct it, or name it under `skip_rows`."
            )
        origin = Origin(file.name, number, split=_SPLITS[fields[0]])
        examples.append(TaskExample(origin, text=fields[-1], label=fields[1]))
    return examples
