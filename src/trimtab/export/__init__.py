"""Edits in the formats that other tools load. Importing a file registers its format."""

from trimtab.export import adapter, checkpoint, control_vector, native
from trimtab.export.base import EXPORTERS, Export, ExportRequest, notes_for, refuse_unless_held, runtimes_for

__all__ = [
    "EXPORTERS",
    "Export",
    "ExportRequest",
    "adapter",
    "checkpoint",
    "control_vector",
    "native",
    "notes_for",
    "refuse_unless_held",
    "runtimes_for",
]
