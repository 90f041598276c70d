"""Keras 3 archives and Keras 2 HDF5 files, read without Keras. No code in a file is run."""
