"""The bundled `weekdays` study, and other words in its sentences. The tests print the figures of docs/results.md."""

import calendar
import csv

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
    print(name, result["verdict"], result["circle"])
    return result


def test_the_weekdays_lie_in_their_order_and_the_answers_follow_a_turn():
    result = result_of("run", "weekdays")
    circle = result["circle"]
    print(circle)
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
