"""Edits in the formats that other tools load. Importing a file registers its format."""

from trimtab.export import adapter, checkpoint, control_vector, native
from trimtab.export.base import EXPORTERS, Shipment, refuse_unless_held

__all__ = ["EXPORTERS", "Shipment", "adapter", "checkpoint", "control_vector", "native", "refuse_unless_held"]
