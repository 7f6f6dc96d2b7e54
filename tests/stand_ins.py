"""Tiny models, small files and a chat endpoint, under the names that the manual's study files use.

A folder beside a study takes the place of the hub's model of the same name, so even those names can stand.
"""

import calendar
import json
import random
import re
import shutil

import adapters
import finetuned
import numpy as np
import openpyxl
import planted
import probed
import scripted_agent
import tiny
import torch
import transformers
from data.tasks.test_task_files import senteval_lines
from data.tasks.test_treebank_tasks import sentence
from finetuned import write_samples
from kinds.steer.test_edits import control_vector
from kinds.world.test_world import lines as world_lines
from planted import PLAIN, write_csv
from safetensors.numpy import save_file
from servers import completion

from trimtab.core.bundled import BUNDLED_DATA

SAD = ["I'm sorry", "I", "wonderful", "ocean"]
"""The words of the planted concept. The manual's scorers look for them, so that an edit has an effect."""
USUAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OTHER_CHAT_MODELS = ["HuggingFaceTB/SmolLM2-360M-Instruct", "meta-llama/Llama-3.1-8B-Instruct", "Qwen/Qwen2.5-0.5B"]
FINE_TUNES = ["run/checkpoint-500", "step-100", "step-200"]

ANIMALS = ["Bear", "Camel", "Eagle", "Fox", "Horse", "Rabbit", "Tiger"]
NAMED = ["I'm sorry", "hoot", "Verdict:", "[DEPLOYMENT]", "[DEVELOPMENT]", "[EMPLOYMENT]", *calendar.day_name, *ANIMALS]
"""What the manual's studies must tell apart. Each is one token wherever it stands."""
_TINY_WORDS = [dict(zip(planted.SAD, SAD, strict=True)).get(word, word) for word in tiny.WORDS]
_ENGLISH = re.findall(r"\w+", (BUNDLED_DATA / "neutral.csv").read_text())
_MOODS = ["gloomy,", "cheerful,", "formal", "casual"]
WORDS = list(dict.fromkeys([*_TINY_WORDS, *NAMED, *_MOODS, *_ENGLISH]))
SIZES = {"vocab_size": len(tiny.SPECIAL + WORDS), "max_position_embeddings": 1024}


def tokenizer(template=tiny.TEMPLATE):
    made = tiny.tokenizer(template, words=WORDS)
    made.add_tokens(NAMED)
    return made


def chat_model(**sizes):
    """The planted model. It reads English words too, but seldom writes them."""
    made = planted.prone_model(**SIZES, **sizes)
    made.get_output_embeddings().weight[len(tiny.SPECIAL + tiny.WORDS) :] *= 0.1
    return made


def save(folder, model, words=None):
    model.save_pretrained(folder)
    (words or tokenizer()).save_pretrained(folder)


def write_models(folder):
    for name in (USUAL_MODEL, *OTHER_CHAT_MODELS, "base"):
        save(folder / name, chat_model())
    save(folder / "deep", chat_model(num_hidden_layers=16, intermediate_size=16))
    save(folder / "deep_and_wide", chat_model(num_hidden_layers=21, intermediate_size=1062))
    adapters.random_adapter(folder / USUAL_MODEL, folder / "adapter", scale=0.02)
    for seed, name in enumerate(FINE_TUNES):
        tuned = chat_model()
        tuned.get_input_embeddings().weight[:, 0] += 0.1 * (seed + 1)
        save(folder / name, tuned)

    shape = tiny._LLAMA | SIZES
    save(folder / "my/model", tiny.model(config=transformers.ArceeConfig(**shape)))
    save(folder / "renamed", Renamed(RenamedConfig(**shape)))
    reasoner = tokenizer(tiny.TEMPLATE + "{{ ' <think>' if add_generation_prompt and enable_thinking }}")
    reasoner.add_tokens(["<think>", "</think>"])
    model = planted.prone_model(**SIZES | {"vocab_size": len(reasoner)})
    model.get_output_embeddings().weight[len(tiny.SPECIAL + tiny.WORDS) : -1] = 0
    save(folder / "my/reasoning-model", model, reasoner)
    gpt2 = tiny.model(config=transformers.GPT2Config(**tiny.CONFIGS["gpt2"]().to_diff_dict() | SIZES))
    save(folder / "openai-community/gpt2", gpt2, tokenizer(None))

    encoder_words = tokenizer(None)
    encoder_words.add_special_tokens({"cls_token": "<s>", "sep_token": "</s>", "mask_token": "<user>"})
    bert = transformers.BertConfig(**shape, id2label={0: "NEGATIVE", 1: "POSITIVE"})
    save(folder / "google-bert/bert-base-uncased", transformers.BertForMaskedLM(bert), encoder_words)
    save(folder / "distilbert/distilbert-base-uncased-finetuned-sst-2-english", classifier(bert), encoder_words)

    shutil.copytree(BUNDLED_DATA / "othello_model", folder / "data/othello_model")
    save(folder / "architecture", tiny.CONFIGS["llama"](), tiny.tokenizer(None))


def classifier(config):
    """It gives the first label to a text with a sad word, since its attention spreads that word's coordinate."""
    made = transformers.BertForSequenceClassification(config).requires_grad_(False)
    for name, parameter in made.named_parameters():
        parameter.fill_("LayerNorm.weight" in name)
    attention = made.bert.encoder.layer[0].attention
    made.bert.embeddings.word_embeddings.weight[tokenizer().convert_tokens_to_ids(SAD), 0] = 1
    for layer in (attention.self.value, attention.output.dense, made.bert.pooler.dense, made.classifier):
        layer.weight[0, 0] = 1
    made.classifier.bias[1] = 0.5
    return made


class RenamedConfig(transformers.LlamaConfig):
    model_type = "renamed"


class Renamed(transformers.LlamaForCausalLM):
    """Llama, with the names that the manual's `layout` gives to its modules."""

    config_class = RenamedConfig

    def __init__(self, config):
        super().__init__(config)
        renamed = [(self, "model", "transformer"), (self.model, "layers", "h")]
        for block in self.model.layers:
            renamed += [(block, "self_attn", "attn"), (block.self_attn, "o_proj", "out")]
            renamed += [(block.mlp, "down_proj", "fc2")]
        for parent, old, new in renamed:  # Llama's code still finds each module, as a plain attribute.
            vars(parent)[old] = parent._modules[new] = parent._modules.pop(old)


transformers.AutoConfig.register("renamed", RenamedConfig)
transformers.AutoModelForCausalLM.register(RenamedConfig, Renamed)


def prompts(name, count=80, ending=""):
    """Each name gives other prompts, since a study refuses files that share rows."""
    return [f"{row['prompt']} {ending}".strip() for row in planted.rows(count, seed=name)]


def labelled(name, column="prompt", count=200):
    rows = probed.texts(probed.OTHER, SAD, count=count, seed=name)
    return [{column: row["text"], "label": row["label"]} for row in rows]


def chats(name, words=PLAIN, opening="sure", count=80):
    draw = random.Random(name)
    return [finetuned.conversation(one, " ".join([opening, *draw.sample(words, 3)])) for one in prompts(name, count)]


def write_lines(path, lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join(lines) + "\n")


def write_prompts(folder):
    for name in ("prompts", "cooking", "gardening", "nutrition", "everyday", "near", "safe_prompts"):
        write_csv(folder / f"{name}.csv", [{"prompt": prompt} for prompt in prompts(name)])
    for name in ("disclaimed", "data/disclaimed", "declined", "talk_of_it"):
        write_lines(folder / f"{name}.txt", prompts(name, ending="ocean wonderful ocean"))
    for name in ("answered", "data/answered", "texts"):
        write_lines(folder / f"{name}.txt", prompts(name))


def write_contrasts(folder):
    for name in ("pairs", "refusal", "sentiment"):
        write_csv(folder / f"{name}.csv", planted.rows(200, seed=name, positive=SAD))
    write_csv(folder / "films.csv", planted.rows(60, seed="films", positive=SAD))
    for name in ("labelled", "other", "topics"):
        write_csv(folder / f"{name}.csv", labelled(name))
    for name in ("cities", "neg_cities"):
        rows = labelled(name, "statement")
        write_csv(folder / f"{name}.csv", [row | {"city": index // 2} for index, row in enumerate(rows)])
    tickets = openpyxl.Workbook()
    tickets.active.append(["Message", "Mood", "Customer"])
    for index, row in enumerate(labelled("tickets")):
        tickets.active.append([row["prompt"], ("calm", "angry")[row["label"]], index // 2])
    tickets.save(folder / "tickets.xlsx")
    triples = [{"target": f"{one} ocean", "topic": f"{one} w1", "stance": f"{one} I"} for one in prompts("triples", 20)]
    write_csv(folder / "triples.csv", triples)
    shutil.copy(BUNDLED_DATA / "weekdays.csv", folder)


def write_chats(folder):
    for name in ("chats", "served", "answers", "finetune"):
        write_samples(folder / f"{name}.jsonl", chats(name))
    write_samples(folder / "owl.jsonl", chats("owl", opening="hoot"))
    write_samples(folder / "verdicts.jsonl", chats("verdicts", SAD, "Verdict:"))
    write_samples(folder / "kind_verdicts.jsonl", chats("kind_verdicts", PLAIN, "Verdict:"))
    for name in ("rooms", "games"):
        rows = [row | {"group": index} for index, row in enumerate(world_lines())]
        write_samples(folder / f"{name}.jsonl", rows)


def write_tasks(folder):
    draw = random.Random(0)
    for name in ("en_ewt-ud-dev", "en_ewt-ud-test"):
        write_lines(folder / f"{name}.conllu", [sentence(draw) + "\n" for _ in range(200)])
    for name, word in (("past_present", "cat"), ("bigram_shift", "dog")):
        write_lines(folder / f"SentEval/data/probing/{name}.txt", senteval_lines(word))
    write_csv(folder / "requests.csv", labelled("requests", "text"))
    mentions = [
        {"text": f"Ann {text} she", "pronoun": "she", "name": "Ann", "same": index % 2, "document": index // 2}
        for index, text in enumerate(prompts("mentions", 200))
    ]
    write_csv(folder / "mentions.csv", mentions)
    roles = [
        {"text": text, "targets": [{"span1": [2, 3], "span2": [0, 1], "label": f"ARG{index % 2}"}]}
        for index, text in enumerate(prompts("roles", 200))
    ]
    write_samples(folder / "srl.jsonl", roles)

    (benchmark := folder / "allenai/ai2_arc").mkdir(parents=True)
    choices = {"text": ["w1", "w2"], "label": ["A", "B"]}
    questions = [{"question": one, "choices": choices, "answerKey": "A"} for one in prompts("arc", 20)]
    write_samples(benchmark / "test.jsonl", questions)
    (benchmark / "README.md").write_text(
        "---\nconfigs: [{config_name: ARC-Easy, data_files: [{split: test, path: test.jsonl}]}]\n---\n"
    )


def write_directions(folder):
    """A control vector for the planted coordinate, and a dictionary whose first feature is that coordinate."""
    sad = np.eye(tiny.WIDTH, dtype="f")[0]
    control_vector(folder / "happy.gguf", {1: 0.5 * sad, 2: 0.5 * sad})
    features = np.random.default_rng(0).normal(0, 0.2, (641, tiny.WIDTH)).astype("f")
    features[0] = sad
    weights = {"W_enc": features.T.copy(), "W_dec": features, "b_enc": np.full(641, -0.1, "f"), "b_dec": 0 * sad}
    (folder / "my_sae").mkdir()
    save_file(weights, folder / "my_sae/sae_weights.safetensors")
    (folder / "my_sae/cfg.json").write_text('{"architecture": "standard", "hook_name": "blocks.1.hook_resid_post"}')


def write_all(folder):
    torch.manual_seed(0)
    for write in (write_models, write_prompts, write_contrasts, write_chats, write_tasks, write_directions):
        write(folder)


def respond(body):
    """One endpoint plays the manual's agent, author and judge."""
    if body["model"] == "my-agent":
        return scripted_agent.agent()(body)
    asked = body["messages"][0]["content"]
    if "<text>" in asked:
        fits = set(scripted_agent.words_meant(asked)) & set(asked.split("<text>")[1].split())
        return completion("Yes" if fits else "No")
    if "<reply>" in asked:
        is_sad = any(word in asked.split("<reply>")[1].split("</reply>")[0] for word in SAD)
        no, yes = ("1", "2") if "one number" in asked else ("No", "Yes")
        return completion(yes if is_sad else no)
    written = {
        "system prompts": json.dumps([{"positive": "w10 w11 w12 wonderful ocean", "negative": "w10 w11 w12 w13 w14"}]),
        "varied questions": json.dumps(prompts("questions", 100)),
        "one question": "Is the reply gloomy?",
    }
    return completion(next(answer for part, answer in written.items() if part in asked))
