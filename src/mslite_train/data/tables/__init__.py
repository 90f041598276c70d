"""The parts of `table_dataset.py`: from a file's rows, by way of its columns, to windows.

Rows are numbered as a spreadsheet shows them, from 1. Columns are given by their position, from 0.
"""
