"""The report: one HTML file that needs no network, the same facts as JSON, and the replies as CSV."""
