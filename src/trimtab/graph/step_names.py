"""What progress calls the steps that several assets share. A run shows each name once, however many assets have it."""

from trimtab.graph.asset import Asset

READING = "Reading the data"
CHECKING = "Checking the data"
SPLITTING = "Splitting the data into train, select and held-out rows"
SAVING_CANARIES = "Saving a few measurements for the nightly runs to compare with"


def recording_activations(split: Asset) -> str:
    """The name of the step that runs the model on a split, such as `train_split`."""
    rows = split.name.removesuffix("_split").replace("heldout", "held-out")
    return f"Recording the model's activations on the {rows} rows"
