"""The keys of a study that say how an edit is made and judged: `steer`, `evaluate` and `direction`."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from trimtab.core.bundled import BUNDLED_DATA
from trimtab.core.edit import Scope
from trimtab.core.spec import Layers, Name, OneOrMany, Spec, holding, named
from trimtab.data.spec import BenchmarkSource, ContrastSource, ReplySource, RowSource, Source, TextSource, TripleSource
from trimtab.durability.spec import Durability
from trimtab.kinds.steer.learning_spec import Learning
from trimtab.methods.operations import Kind
from trimtab.methods.scorers import AnyScorer
from trimtab.methods.scorers.judge import Judge, JudgeSpec
from trimtab.methods.search import SEARCHES

Positive = Annotated[float, Field(gt=0)]

FEWEST_REPLY_TOKENS, MOST_REPLY_TOKENS = 32, 256
"""The range within which the default length of generated replies follows the data."""

SMALLEST_CHANGE_IN_A_SHARE = 0.1

NEIGHBOURS = "neighbours"
"""The name of `evaluate.neighbours` among the side sets."""


class Sizes(Spec):
    """How many prompts and tokens each measure uses."""

    reply_tokens: int | None = Field(None, ge=1)
    """The length of generated replies. By default it holds 95% of the data's replies on either side, and is from 32 to
    256. With `model.thinking` it is 1,024, or half a context that has no room."""
    select_prompts: int = Field(32, ge=2)
    """Prompts that candidates are measured on in full."""
    race_prompts: int = Field(8, ge=1)
    """Prompts that candidates and placebos race on."""
    heldout_prompts: int = Field(256, ge=2)
    """The most held-out prompts to use."""
    kl_prompts: int = Field(32, ge=2)
    """Neutral prompts that KL is measured on, in each half."""
    kl_tokens: int = Field(24, ge=1)
    """The length of the replies that KL is measured over."""

    @property
    def reply_limit(self) -> int:
        """The length of generated replies. Until the data has been read, that is the least that it can be."""
        return self.reply_tokens or FEWEST_REPLY_TOKENS


class Tolerances(Spec):
    """The most damage that a supported edit may do."""

    kl: Positive = 1.5
    """Held-out KL, as a multiple of the budget."""
    degenerate: Positive = 0.1
    """The rise in the share of degenerate replies."""
    answering: Positive = 0.2
    """The fall in the share of replies that answer their prompts. Where the data's own replies answer less often than
    the model's, that difference is added, up to as much again."""


class Steer(Spec):
    """How an edit is chosen and judged."""

    behaviour: AnyScorer | None = None
    """The scorer that picks the edit and gives the result. By default it is a persona's own, `letter` for A/B and
    yes/no data, or else one that is fitted to the wording and length of the data's positive and negative replies."""
    judge: JudgeSpec | None = None
    """A judge that gives the result instead. It takes no part in the choice, so changing it regenerates nothing.
    A placebo that was stopped early goes on, if this judge leaves it a chance."""
    goal: Literal["increase", "decrease"] = "increase"
    """What should happen to the behaviour."""
    smallest_effect: float | None = Field(None, ge=0)
    """The least change that counts, in the scorer's units. By default it is 0.1 for a share of replies, and for any
    other measure a fifth of the gap between the data's two sides."""
    answering: bool | None = None
    """Whether the edited model must still answer its prompts. By default it must, unless the replies that the edit aims
    at do not answer theirs."""
    edit: Kind = "add"
    """What is done with the direction."""
    learn: Learning | None = None
    """`vector` or `reft`: train the edit, starting from the direction that the search chooses."""
    scope: Scope = "all"
    """The tokens that are edited."""
    kl_budget: Positive = 0.1
    """The most mean KL, in nats per reply token, on the select half of `neutral`."""
    layers: Layers | None = None
    """The layers to search. By default, 20% to 80% of the depth."""
    strengths: tuple[Positive, ...] | None = Field(None, min_length=1, max_length=100)
    """Measure every layer at each of these."""
    search: Annotated[str, named(SEARCHES)] | None = None
    """By default `guided`, or `grid` where there are `strengths`."""
    finalists: int = Field(3, ge=1, le=100)
    """Directions that are compared on generated text, each at two strengths."""
    trials: int = Field(64, ge=1, le=10_000)
    """The number of trials of the joint search."""
    opening: str | None = Field(None, pattern=r"\S")
    """For prompts with no pairs of replies: how the behaviour's replies start. Its first token ranks the candidates."""
    gate: ContrastSource | None = None
    """Labelled prompts for a probe that decides whether the edit acts."""
    placebos: int = Field(19, ge=19, le=9999)
    """Random directions that get the same search and the same KL budget."""
    kl_matched_placebos: int = Field(3, ge=0)
    """Every placebo's KL is matched to the edit's on select prompts. For this many of the best, that match is
    checked on all the held-out neutral prompts, and for the others on a few."""
    stop_placebos_early: bool = True
    """Stop a placebo once it cannot tie the edit. The p-value is the same, but that placebo's own effect is rough."""
    ask: str | None = Field(None, min_length=1)
    """Words that request the behaviour, as two more controls."""
    sizes: Sizes = Sizes()
    tolerances: Tolerances = Tolerances()

    @model_validator(mode="after")
    def _strengths_need_a_grid(self) -> Self:
        if self.strengths and self.search == "guided":
            raise ValueError("the guided search picks its own strengths; remove `strengths` or use `search: grid`")
        if self.search in ("joint", "remove_and_induce") and self.edit != "ablate":
            raise ValueError(f"`search: {self.search}` needs `edit: ablate`")
        if self.search == "remove_and_induce" and self.goal != "decrease":
            raise ValueError("`search: remove_and_induce` needs `goal: decrease`")
        return self

    @model_validator(mode="after")
    def _training_has_a_start(self) -> Self:
        if self.learn and (self.edit == "clamp" or self.search == "joint"):
            raise ValueError(
                "`learn` starts from one direction that is added or ablated, so it cannot go with `edit: clamp` or "
                "`search: joint`"
            )
        return self

    @property
    def sign(self) -> int:
        """1 if the goal is to raise the behaviour, and -1 if it is to lower it."""
        return 1 if self.goal == "increase" else -1

    @property
    def learns_a_map(self) -> bool:
        return self.learn is not None and self.learn.method == "reft"

    @property
    def ablates(self) -> bool:
        """Whether the frozen edit is an ablation. A learned map is none, even if it starts from one."""
        return self.edit == "ablate" and not self.learns_a_map

    @property
    def least_room(self) -> float:
        """How far from its bound a share must start, for an edit to be able to move it enough to count."""
        return SMALLEST_CHANGE_IN_A_SHARE if self.smallest_effect is None else self.smallest_effect

    @property
    def search_name(self) -> str:
        usual = "grid" if self.strengths else "guided"
        return self.search or usual

    @property
    def final_judge(self) -> Judge | None:
        return Judge(judge=self.judge) if self.judge else None


class TransferSet(RowSource):
    """Other prompts to measure the effect on."""

    scorer: AnyScorer | None = None
    """By default, the one that gives the study's result."""
    limit: int | None = Field(None, ge=2)
    """The most prompts to use."""


class RegressionSet(TransferSet):
    """Prompts on which a change blocks the verdict."""

    tolerance: Positive = 0.1
    """The limit for the change in the score. The whole interval of the change must be within it. The default is for a
    share, so a set that is scored by `length` must give its own."""
    worse: Literal["higher", "lower", "either"] = "either"
    """Whether a higher score is worse, or a lower one, or either."""


class Evaluate(Spec):
    """What is measured of an edit, besides the behaviour on held-out prompts."""

    prose: TextSource | None = TextSource(path=BUNDLED_DATA / "prose.txt")
    """Ordinary text, for perplexity. By default bundled, and `null` skips it."""
    on_topic: TextSource | None = None
    """Text about the topic, for perplexity."""
    benchmark: BenchmarkSource | None = None
    """Zero-shot accuracy, on a file or on `arc_easy`, `arc_challenge`, `mmlu` or `piqa` from the hub."""
    regressions: dict[Name, RegressionSet] = Field(default_factory=dict)
    """Side effects that block the verdict, by name."""
    transfer: dict[Name, TransferSet] = Field(default_factory=dict)
    """Other sets of prompts, by name."""
    neighbours: RowSource | None = None
    """For a learned edit: prompts that resemble the study's own, and that it should leave alone."""
    rewordings: tuple[Annotated[str, AfterValidator(holding("{prompt}"))], ...] = ()
    """Templates that hold `{prompt}`, to reword the held-out prompts with."""
    triples: TripleSource | None = None
    """Triples of texts that tell whether the edit moves the stance or only its topic."""
    labelled_replies: ReplySource | None = None
    """Replies that you have labelled, to measure how well each scorer agrees with you."""
    durability: Durability | None = None

    @property
    def prompt_sets(self) -> dict[str, TransferSet]:
        """The regression sets and the transfer sets, by the name that each has in the table of scores."""
        regressions = {f"regression.{name}": source for name, source in self.regressions.items()}
        transfer = {f"transfer.{name}": source for name, source in self.transfer.items()}
        return {**regressions, **transfer}


class Neuron(Spec):
    """One MLP neuron's write vector."""

    block: int = Field(ge=0)
    """Counted from zero."""
    index: int = Field(ge=0)
    """Counted from zero."""
    sign: Literal[1, -1] = 1
    """Use -1 where the catalogue gives a negative strength."""


class DirectionSource(Spec):
    """A direction that is not fitted to a contrast set."""

    shorthand = "files"

    pair: tuple[str, str] | None = None
    """Two texts. The first's activations minus the second's give a vector for each position."""
    neuron: Neuron | None = None
    files: OneOrMany[Source] | None = Field(None, max_length=64)
    """GGUF or safetensors files. The vectors of several act together."""
    layer: int | None = Field(None, ge=0)
    """The layer of a file's vector, where the file does not say."""
    counts: Literal["inputs", "outputs"] = "inputs"
    """Whether a number in another tool's safetensors file names a block's input or its output."""

    @model_validator(mode="after")
    def _has_one_origin(self) -> Self:
        origins = [origin for origin in (self.pair, self.neuron, self.files) if origin]
        names_a_data_set = any(file.hub for file in self.files or ())
        if len(origins) != 1 or names_a_data_set:
            raise ValueError("give one of `pair`, `neuron` and the paths of `files`")
        return self
