"""The result of testing a suite of tasks on held-out rows, and the criteria that it must meet."""

from collections.abc import Mapping, Sequence

from trimtab.core.errors import listing
from trimtab.core.result import Result
from trimtab.data.tasks.spec import ABOUT_LENGTH
from trimtab.display.figures import interval
from trimtab.kinds.tasks.controls import LENGTH, UNTRAINED, WORDS
from trimtab.stats.intervals import Interval
from trimtab.stats.layer_order import Gap
from trimtab.stats.verdict import SIGNIFICANCE, Criterion, State, TrackedMetric, Verdict, above_zero, weakest

_MOST_NAMES = 30


class Baseline(Result):
    """The same probe on simpler inputs."""

    accuracy: Interval
    gain: Interval
    """How much more accurate the task's own probe is."""


class TaskScores(Result):
    """One task's held-out figures. An accuracy is the mean of the refits'."""

    spans: int
    classes: int
    train_examples: int
    heldout_examples: int
    layer: int
    """The layer that the select split chose."""
    accuracy: Interval
    """At that layer."""
    chance: float
    """The share of the commonest class."""
    p: float
    """Against the probes that were fitted to permuted labels."""
    baselines: dict[str, Baseline]
    selectivity: Interval | None
    """The accuracy less that on a control task. A task about whole texts has none."""
    by_layer: list[float]
    by_growing_mix: list[float]
    """The accuracy of the mix of the layers up to each."""
    mix_accuracy: Interval
    mix_weights: list[float]
    peak: Interval | None
    expected_layer: Interval | None
    centre_of_gravity: Interval

    @property
    def above_chance(self) -> State:
        if self.accuracy.low > self.chance:
            return "passed"
        return "unclear" if self.accuracy.value > self.chance else "failed"


class TasksHeadline(Result):
    layers: list[int]
    tasks: dict[str, TaskScores]
    """In the order of their peaks. Those that have none come last."""
    order: list[Gap]
    """The pairs of tasks whose gap has an interval above zero."""
    pairs: int
    """How many pairs were compared."""


class TasksVerdict(Verdict[TasksHeadline]):
    def summary(self) -> list[str]:
        assert self.headline
        order = self.headline.order
        if not order:
            return ["No task is shown to peak earlier than another."]
        clearest = max(order, key=lambda gap: gap.layers.low)
        return [
            f"Of {self.headline.pairs} pairs of tasks, {len(order)} peak in a clear order. The clearest is "
            f"{clearest.earlier} before {clearest.later}, by {interval(clearest.layers)} layers."
        ]

    def tracked(self) -> dict[str, TrackedMetric]:
        tasks = self.headline.tasks if self.headline else {}
        return {
            f"The accuracy on {name}": TrackedMetric(task.accuracy, "lower", is_effect=True)
            for name, task in tasks.items()
        }


def _of_every_task(name: str, states: Mapping[str, State], claim: str) -> Criterion:
    """A criterion that every task must meet. Its reason names those that do not."""
    passed = sum(state == "passed" for state in states.values())
    sentences = [f"The probe {claim} on {passed} of {len(states)} {'task' if len(states) == 1 else 'tasks'}."]
    for state, words in (("unclear", "That is unclear for"), ("failed", "It does not on")):
        if tasks := [task for task in states if states[task] == state]:
            sentences.append(f"{words} {listing(tasks, _MOST_NAMES)}.")
    return Criterion(name, weakest(*states.values()), " ".join(sentences))


def criteria_of(tasks: Mapping[str, TaskScores], permutations: int) -> list[Criterion]:
    chance = {name: task.above_chance for name, task in tasks.items()}
    permuted: dict[str, State] = {name: "passed" if one.p <= SIGNIFICANCE else "failed" for name, one in tasks.items()}
    length = {name: above_zero(one.baselines[LENGTH].gain) for name, one in tasks.items() if name not in ABOUT_LENGTH}
    criteria = [
        _of_every_task("Probes", chance, "beats chance"),
        _of_every_task("Permuted labels", permuted, f"beats {permutations} probes of permuted labels (p ≤ 0.05)"),
    ]
    return [*criteria, _of_every_task("Text length", length, "beats length and position")] if length else criteria


def remarks_on_baselines(tasks: Mapping[str, TaskScores]) -> Sequence[str]:
    """Name the tasks that can be read, though the model need not have learned them."""
    remarks = []
    readable = {name: task for name, task in tasks.items() if task.above_chance == "passed"}
    for baseline, words in ((WORDS, "a bag of words"), (UNTRAINED, "an untrained model")):
        compared = {name: task.baselines[baseline] for name, task in readable.items() if baseline in task.baselines}
        if as_good := [name for name, one in compared.items() if one.gain.low <= 0]:
            remarks.append(f"The model is not shown to beat {words} on {listing(as_good, _MOST_NAMES)}.")
    return remarks
