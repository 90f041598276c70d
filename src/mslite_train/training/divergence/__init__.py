"""Notices when a run diverges, and keeps a good state to go back to."""
