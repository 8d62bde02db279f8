"""The experiments of the two papers. Run them from the source folder, as in `python -m papers.tables`."""
