"""Reading and writing what the commands work on: models, corpora, tables, event files and results."""
