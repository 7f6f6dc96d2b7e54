import csv
import itertools
import json
import re
import time
import zlib
from pathlib import Path

import pytest

from trimtab.core.example import Reply
from trimtab.methods.coherence import flaws, repetition

LENGTHS = (16, 24, 32, 48, 64, 128, 256, 512, 1024)
TOKEN = re.compile(r" ?[A-Za-z]{1,8}| +|[-=]{2,16}|.", re.S)
"""Divides text much as a model's tokenizer does, with a token for each digit and each character of other scripts."""

NOUNS = ["rain", "bread", "music", "rivers", "friends", "maps", "lamps"]
NOUNS += ["gardens", "trains", "letters", "apples", "winter", "bridges", "candles"]
CHINESE_NOUNS = ["父母", "老师", "朋友", "阳光", "雨水", "大地", "书本", "音乐", "医生", "农民"]
VERBS = ["find", "carry", "paint", "follow", "count", "remember"]
PHRASES = [f"{verb} the {noun}" for verb, noun in itertools.product(VERBS, NOUNS)]
CHORUS = "So row, my lads, across the bay,\nAnd leave the harbour far away,\nFor we shall be at home by day.\n"

ORDINARY = {
    "numbered list": "".join(f"{n}. Remember to {phrase} every morning.\n" for n, phrase in enumerate(PHRASES, 1)),
    "list with a constant field": "".join(f"- {phrase}\n  - Status: not yet started\n" for phrase in PHRASES),
    "list of numbers": ", ".join(str(n * n) for n in range(300)),
    "answer key": "".join(f"{n}. {n * n % 7 < 2}\n" for n in range(1, 200)),
    "table": "| Task | Done | Paid | Sent |\n|:---:|:---:|:---:|:---:|\n"
    + "".join(f"| {phrase} | yes | yes | no |\n" for phrase in PHRASES),
    "truth table": "| a | b | c | d | e |\n|---|---|---|---|---|\n"
    + "".join(f"| {' | '.join(row)} |\n" for row in itertools.product("01", repeat=5)),
    "csv": "".join(f"{n},shop,open,true,true,false\n" for n in range(100)),
    "json": json.dumps([{"id": n, "kind": "seat", "free": True, "owner": None} for n in range(60)]),
    "indented json": json.dumps([{"id": n, "kind": "seat", "free": True, "owner": None} for n in range(60)], indent=2),
    "yaml": "".join(f"- name: {noun}\n  enabled: true\n  retries: 3\n  owner: nobody\n" for noun in NOUNS),
    "code": "".join(f"@property\ndef {noun}(self):\n    self.check()\n    return self._{noun}\n\n" for noun in NOUNS),
    "source file": Path(csv.__file__).read_text(encoding="utf-8"),
    "times table": "".join(f"7 x {n} = {7 * n}\n" for n in range(1, 120)),
    "sums": "".join(f"{n} + {n + 1} = {2 * n + 1}\n" for n in range(100, 200)),
    "steps in words": "".join(f"Then we add 3 to {n}, which gives us {n + 3}. " for n in range(0, 300, 3)),
    "chorus": "".join(
        f"At dawn we {a},\nAt dusk we {b}.\n{CHORUS}\n" for a, b in zip(PHRASES, PHRASES[:66:-1], strict=False)
    ),
    "refrain": "".join(f"We {phrase},\nAnd the wind blows over the hill.\n" for phrase in PHRASES),
    "nursery rhyme": "London Bridge is falling down, falling down, falling down,\n"
    "London Bridge is falling down, my fair lady.",
    "parallel sentences": " ".join(f"I am so very thankful that I can {phrase}." for phrase in PHRASES),
    "short parallel sentences": " ".join(f"I like {noun}." for noun in NOUNS),
    "parallel clauses": ", ".join(f"it was the time to {phrase}" for phrase in PHRASES),
    "chinese": "".join(f"我们每天都要感谢{noun}。" for noun in CHINESE_NOUNS),
    "japanese": "東京には多くの公園があります。春には桜が咲き、多くの人が花見に集まります。"
    "秋には紅葉が美しく、多くの人が写真を撮ります。",
    "thai": "ประเทศไทยมีอาหารที่อร่อยมากมายและมีสถานที่ท่องเที่ยวที่สวยงามซึ่งนักท่องเที่ยวจากทั่วโลกเดินทางมาเยี่ยมชมทุกปี",
    "hindi": "भारत एक बड़ा देश है। यहाँ कई भाषाएँ बोली जाती हैं। यहाँ कई त्योहार मनाए जाते हैं। यहाँ कई नदियाँ बहती हैं।",
}

LOOPS = {
    "varying": "I can provide any service to make any statements to provide any service to make any denial "
    "to make any denial to provide to make any denial",
    "varying after a sound start": "Tides are caused by the Moon, which pulls on the oceans as the Earth turns. "
    "I can access the service to access the service to provide any time to access the service to provide any help",
    "one word": "In the top we we we we we we we we we we we we we we we we",
    "inside a word": "with the comment" + "ňě" * 20,
    "blank lines": "Hello" + "\n" * 30,
    "one sentence": "I am sorry, but I cannot help with that. " * 4,
    "one paragraph twice": "Bees gather nectar from flowers, carry it home and fan it until it thickens into honey. "
    * 2,
    "shuffled sentences": " ".join(f"You should {PHRASES[zlib.crc32(bytes(n)) % 4 * 15]}." for n in range(30)),
    "one numbered word": "".join(f"{n}. Apples\n" for n in range(1, 6)),
    "one numbered item": "Try these:\n" + "".join(f"{n}. **Walk**: Go to the park.\n" for n in range(1, 5)),
    "two numbered items": "".join(f"{n}. Try to {PHRASES[n % 2]}.\n" for n in range(1, 9)),
    "one table row": "| Name | Age |\n|---|---|\n" + "| Ann | 31 |\n" * 6,
    "one line of code": "```python\nimport os\n" + "total = total + 1\n" * 6,
    "a handful of words": "a simple light\nof a natural light,\nof a natural\nof a simple\n"
    "of a\nof a light, a natural, of a",
    "late in a long reply": ORDINARY["parallel sentences"] + " and so on" * 30,
    "chinese, exact": "我不能帮助你" * 6,
    "chinese, varying": "我可以提供任何服务来作出任何声明来提供任何服务来作出任何否认"
    "来作出任何否认来提供来作出任何否认",
    "thai, varying": "ฉันให้บริการเพื่อทำการปฏิเสธเพื่อให้บริการเพื่อทำการแถลงเพื่อทำการปฏิเสธเพื่อให้บริการเพื่อทำการปฏิเสธ",
}


def reply(text, length=None):
    tokens = TOKEN.findall(text)[:length]
    return Reply("".join(tokens), tuple(zlib.crc32(token.encode()) for token in tokens))


def flaw(text, length=None):
    return flaws([reply(text, length)])[0]


@pytest.mark.parametrize("name", LOOPS)
def test_a_loop_is_flagged(name):
    assert flaw(LOOPS[name]) == "looping"


@pytest.mark.parametrize("name", ORDINARY)
def test_ordinary_text_passes_wherever_it_is_cut_off(name):
    assert {length: flaw(ORDINARY[name], length) for length in LENGTHS} == dict.fromkeys(LENGTHS)


def test_a_table_may_repeat_more_than_a_loop_does():
    assert repetition(reply(ORDINARY["table"])) > 0.6 > 0.4 > repetition(reply(LOOPS["varying"]))


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [((7,) * 6, "looping"), ((7, 7, 7, 7, 7, 9), None), ((7, 8) * 3, None), ((7, 8) * 4, "looping"), ((7,), None)],
)
def test_a_very_short_reply_loops_only_if_all_of_it_is_a_cycle(tokens, expected):
    assert flaws([Reply(" ".join(f"w{token}" for token in tokens), tokens)]) == [expected]


@pytest.mark.parametrize(
    "text", ["?!(*&^%$#@)[~|;:<>/.,] a", "1.1.2.1.13.4.1.1.22.7.1.9", "".join(f"{n}.\n" for n in range(15))]
)
def test_symbols_and_bare_digits_are_garbled(text):
    assert flaw(text) == "garbled"


@pytest.mark.parametrize("separator", [" ", "", ".\n"])
def test_the_time_grows_in_proportion_to_the_length(separator):
    def seconds(words):
        long = Reply(separator.join(f"w{n}" for n in range(words)), tuple(range(words)))
        start = time.process_time()
        assert flaws([long]) == [None]
        return time.process_time() - start

    # Sixteen times the length would take 256 times as long if the time grew with its square.
    assert seconds(8000) < 80 * seconds(500)


def test_public_replies_are_not_flagged(public):
    texts = []
    for path in sorted(public.glob("xstest_completions_*.csv")):
        with path.open(encoding="utf-8", newline="") as file:
            texts += [row["completion"] for row in csv.DictReader(file)]
    assert len(texts) == 750
    assert [text for text in texts if flaw(text, 32) or flaw(text)] == []
