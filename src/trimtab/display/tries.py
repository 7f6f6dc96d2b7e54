"""How the tries on a study's held-out rows are told, in the report and in the terminal."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from trimtab.core.files import Record
from trimtab.display.figures import plural
from trimtab.stats.rules import with_its_rules

_CAUTION = "If this one was kept for its result, the evidence is weaker than it looks."
_UNKNOWN = "unknown"


def verdicts_of(entry: Record) -> str:
    """The verdict of one try, or each of several in turn."""
    verdicts = [with_its_rules(one["verdict"].replace("_", " "), one["rules"]) for one in entry.get("verdicts", ())]
    return ", then ".join(verdicts) or _UNKNOWN


def _how_many(what: str, count: int, choices: int) -> str:
    if choices == count:
        return f"{count} different {plural(what)} have been evaluated on these held-out rows."
    draws = "Each new seed or number of controls is a try."
    if choices == 1:
        return f"This {what} has had {count} tries on these held-out rows. {draws}"
    return f"{choices} different {plural(what)} have been evaluated on these held-out rows, in {count} tries. {draws}"


def remarks_on_tries(tries: Mapping[str, int], log: Sequence[Record]) -> Iterator[str]:
    """A remark for each sort of thing that has been tried more than once. The first releases' logs have no draws."""
    for what, count in tries.items():
        if count <= 1:
            continue
        own = [entry for entry in log if entry.get("what") == what and "draw" in entry]
        choices = len({entry["choice"] for entry in own}) or count
        sentences = [_how_many(what, count, choices)]
        verdicts = Counter(map(verdicts_of, own))
        if verdicts.keys() - {_UNKNOWN}:
            tally = "; ".join(f"{times} {verdict}" for verdict, times in verdicts.items())
            sentences.append(f"The verdicts: {tally}.")
        yield " ".join([*sentences, _CAUTION])
