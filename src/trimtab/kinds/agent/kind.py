"""The assets of a study in which an agent examines units, and all else that the pipeline needs to know about it."""

from collections.abc import Sequence
from pathlib import Path

from trimtab.core.bundled import BUNDLED_DATA
from trimtab.core.example import Example, Prompt
from trimtab.evaluate.scoring import Scoring
from trimtab.graph.asset import VERDICT_FIELDS, Asset, fields
from trimtab.graph.call import call
from trimtab.graph.estimate import Cost, DataSize, ShownExample
from trimtab.graph.kind import KindAssets, StudyKind
from trimtab.graph.needs import DataNeeds
from trimtab.graph.shared import SharedAssets
from trimtab.graph.step_names import SAVING_CANARIES
from trimtab.kinds.agent.evaluate import FEWEST_FITTING, agent_canary, agent_verdict
from trimtab.kinds.agent.fit import agent_claims
from trimtab.kinds.agent.fitting_texts import ClaimJudge
from trimtab.kinds.agent.spec import Agent
from trimtab.kinds.agent.tools import MOST_TEXTS
from trimtab.kinds.agent.triples import agent_triples
from trimtab.kinds.agent.units import agent_units, plain_text, require_units, texts_of
from trimtab.kinds.features.kind import dictionary_asset
from trimtab.methods.scorers import Exchange
from trimtab.model.tokens import Encoder
from trimtab.stages.model import Model
from trimtab.stages.scorer_models import require_answers
from trimtab.stages.sets import HeldoutSplit
from trimtab.stages.stage_context import StageContext

_ENOUGH_TEXTS = 500
"""With fewer held-out texts, a claim that fits one text in a hundred cannot be tested."""


def _require_judge(ctx: StageContext, model: Model, heldout: HeldoutSplit, judge: ClaimJudge, texts: int) -> None:
    """Refuse a judge that is not set up, or that has no room for the longest text."""
    longest = max(texts_of(heldout, texts), key=len)
    question = Prompt(judge.question(Exchange("", longest)))
    require_answers(ctx, model, judge.judge, "agent.judge", [question], judge.judge.token_limit)


def _warnings(spec: Agent, heldout: HeldoutSplit) -> list[str]:
    """What the endpoints will be asked, which the estimate leaves out, and whether there are too few texts."""
    units, texts = len(spec.indices) + spec.random, len(heldout.cases(1, spec.texts))
    requests = units * (spec.calls + 1 + bool(spec.triples))
    sentences = [f"The agent's endpoint will get up to {requests:,} requests, which hold some of the select texts."]
    if spec.judge:
        sentences.append(f"The judge will get up to {units * texts:,} questions, one for each claim and held-out text.")
    if texts < _ENOUGH_TEXTS:
        sentences.append(
            f"A claim is tested only if {FEWEST_FITTING} of the {texts} held-out texts fit it, so one about a rare "
            "topic will stay unclear. Give `prompts` a few thousand varied texts."
        )
    return sentences


def build(spec: Agent, shared: SharedAssets) -> KindAssets:
    """The units, the agent's claims about them, the triples for those claims, and the verdict."""
    dictionary = dictionary_asset(spec.dictionary, "agent.dictionary") if spec.dictionary else None
    which = {"block": spec.block, "dictionary": dictionary, "indices": spec.indices}
    units = Asset(
        "agent_units",
        call(agent_units, shared.model, shared.select, **which, random=spec.random, texts=spec.texts, seed=shared.seed),
        "The neurons or features to examine and the random directions among them, all on one scale.",
        doing="Choosing the neurons or features to examine",
        gpu=True,
        show=fields("real", "layer"),
    )
    units.require(require_units, shared.model, **which)
    claims = Asset(
        "agent_claims",
        call(
            agent_claims,
            model=shared.model,
            units=units,
            select=shared.select,
            endpoint=spec.endpoint,
            calls=spec.calls,
            reply_tokens=spec.reply_tokens,
            texts=spec.texts,
            judged=spec.judge is not None,
        ),
        "What the agent claims about each unit, with the transcripts.",
        doing="Letting the agent examine each one",
        gpu=True,
        show=fields("agent", "cap"),
    )
    claims.require(spec.endpoint.verify)
    triples = None
    if spec.triples:
        write = call(agent_triples, claims, spec.endpoint, count=spec.triples, reply_tokens=spec.reply_tokens)
        triples = Asset(
            "agent_triples",
            write,
            "For each claim, fresh texts that fit it, each with two near misses.",
            doing="Writing new texts to test each claim on",
        )
    judge = ClaimJudge.of(spec.judge) if spec.judge else None
    verdict = Asset(
        "agent_verdict",
        call(
            agent_verdict,
            model=shared.model,
            units=units,
            claims=claims,
            triples=triples,
            heldout=shared.heldout,
            judge=call(Scoring.of, judge) if judge else None,
            texts=spec.texts,
            smallest_score=spec.smallest_score,
        ),
        "How well each claim foretells its unit on held-out texts, beside the claims about random directions.",
        doing="Testing the agent's claims on held-out texts",
        gpu=True,
        show=VERDICT_FIELDS,
    )
    if judge:
        verdict.require(_require_judge, shared.model, shared.heldout, judge, spec.texts)
    canary = Asset(
        "agent_canary",
        call(agent_canary, shared.model, units, shared.select),
        "The units' peaks on a few texts, which nightly runs measure again without the cache.",
        doing=SAVING_CANARIES,
        gpu=True,
    )
    written = [claims, *filter(None, [triples])]
    return KindAssets(
        verdict=verdict,
        frozen=[*written, units],
        direction=None,
        canary=canary,
        shown=written,
        warnings=[call(_warnings, spec, shared.heldout)],
    )


def estimate(spec: Agent, size: DataSize) -> Cost:
    """Each text is read once, and so are the texts of every call and every triple."""
    corpus = sum(min(size.examples[split], spec.texts) for split in ("select", "heldout"))
    for_each_unit = spec.calls * MOST_TEXTS + 3 * spec.triples
    return Cost(tokens=(corpus + (len(spec.indices) + spec.random) * for_each_unit) * size.prompt_tokens)


def example(spec: Agent, encoder: Encoder, examples: Sequence[Example]) -> ShownExample | None:
    """A text is read with no chat template."""
    text = plain_text(encoder, examples[0].prompt.text)
    return ShownExample(text.ids, text.read) if text.read else None


AGENT = StudyKind(
    "agent",
    Agent,
    build,
    title="Agent",
    estimate=estimate,
    needs=lambda spec, study: DataNeeds(train_split=False, generates=True),
    template=Path(__file__).with_name("section.html"),
    charts="trimtab.kinds.agent.charts",
    default_prompts=BUNDLED_DATA / "neutral.csv",
    example=example,
)
