"""A saved training model as a source: what its file records, how it is opened, and what `make_trainable` keeps."""
