"""The bundled `weekdays` study, and other words in its sentences. The tests print the figures of docs/results.md."""

import calendar
import csv
import json
import random
from pathlib import Path

import probed
import pytest
from commands import result_of

from trimtab.core.bundled import BUNDLED_DATA

pytestmark = pytest.mark.reproduce

DAYS = list(calendar.day_name)
UNORDERED = {
    "furniture": "Bed Bench Chair Desk Shelf Sofa Table",
    "countries": "Brazil Canada Egypt France India Japan Kenya",
    "instruments": "Cello Drum Flute Guitar Harp Piano Violin",
    "clothes": "Belt Coat Dress Glove Hat Shirt Sock",
    "birds": "Crow Duck Hawk Owl Parrot Swan Turkey",
    "vehicles": "Bicycle Boat Bus Plane Taxi Train Truck",
    "subjects": "Biology Chemistry Economics History Law Music Physics",
    "drinks": "Beer Coffee Juice Milk Tea Water Wine",
    "flowers": "Daisy Iris Lily Orchid Poppy Rose Tulip",
    "buildings": "Barn Castle Church Factory Hotel Museum School",
    "landscapes": "Beach Canyon Desert Forest Island Mountain Valley",
    "fish": "Bass Carp Cod Salmon Shark Trout Tuna",
}


def length_criterion(result):
    content = json.loads(Path(result["report"]).with_suffix(".json").read_text())
    return next(gate["reason"] for gate in content["sections"]["circle"]["gates"] if gate["name"] == "Text length")


def in_the_bundled_sentences(folder, name, words, **circle):
    """The result of a study whose labels are these words, each in the place of the day in every sentence."""
    with (BUNDLED_DATA / "weekdays.csv").open(encoding="utf-8") as file:
        mondays = [row for row in csv.DictReader(file) if row["day"] == "Monday"]
    lines = [
        {
            "text": f"{before}{word}{after}",
            "word": word,
            "start": len(before),
            "end": len(before + word),
            "group": group,
        }
        for group, (before, after) in ((row["group"], row["text"].split("Monday")) for row in mondays)
        for word in words
    ]
    data = {"path": "rows.csv", "label": "word", "start": "start", "end": "end"}
    keys = {"probe": None, "data": data, "circle": {"order": words, **circle}}
    path = probed.write(folder, "openai-community/gpt2", lines, name, **keys)
    result = result_of("run", path)
    print(name, result["verdict"], result["circle"], length_criterion(result))
    return result


def test_the_weekdays_lie_in_their_order_and_the_answers_follow_a_turn():
    result = result_of("run", "weekdays")
    circle = result["circle"]
    print(circle, length_criterion(result))
    assert (result["verdict"], circle["found"], circle["rank"]) == ("supported", DAYS, 1)
    assert not any(words["ordered"] for words in circle["unordered"].values())


def test_unordered_words_have_no_order(tmp_path):
    (_, labels), *controls = ((name, words.split()) for name, words in UNORDERED.items())
    result = in_the_bundled_sentences(tmp_path, "furniture", labels, unordered=dict(controls))
    assert result["verdict"] == "not_supported"
    lists = [result["circle"], *result["circle"]["unordered"].values()]
    assert sum(one["ordered"] for one in lists) <= 1  # By chance, more would pass less than once in a hundred times.


def test_the_months_lie_on_a_circle(tmp_path):
    assert in_the_bundled_sentences(tmp_path, "months", list(calendar.month_name)[1:])["verdict"] == "supported"


def test_numbers_lie_on_a_line(tmp_path):
    numbers = ["two", "three", "four", "five", "six", "seven", "eight", "nine"]
    assert in_the_bundled_sentences(tmp_path, "numbers", numbers, cyclic=False)["verdict"] == "supported"


def test_labels_that_only_say_how_long_a_text_is_lie_on_a_line_and_are_not_supported(tmp_path):
    draw = random.Random(0)
    words = ["table", "river", "green", "walk", "paper", "cloud", "seven", "music", "stone", "window"]
    lines = [
        {
            "text": " ".join(draw.choices(words, k=3 + 4 * place + draw.randrange(3))) + ".",
            "label": place + 1,
            "group": group,
        }
        for group, place in enumerate([*range(6)] * 60)
    ]
    keys = {"data": {"path": "rows.csv", "near_copies": "keep"}, "circle": {"order": [*range(1, 7)], "cyclic": False}}
    result = result_of("run", probed.write(tmp_path, "openai-community/gpt2", lines, "lengths", probe=None, **keys))
    print(result["circle"], length_criterion(result))
    assert (result["circle"]["rank"], result["verdict"]) == (1, "not_supported")
