"""The plug-ins of the pipeline: extractors, scorers and searches. Each is registered under its name in a study."""
