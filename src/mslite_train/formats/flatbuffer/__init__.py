"""Reads and writes FlatBuffers, the encoding of .ms and TFLite files, with each table as a dict.

A `Schema` describes the tables in the short notation of `layout`, so no generated code is needed. The `flatbuffers`
package is not used: its reader checks no bounds, and its builder takes seconds for a large graph.
"""

from mslite_train.formats.flatbuffer.columns import ColumnReader, Columns
from mslite_train.formats.flatbuffer.reader import Reader
from mslite_train.formats.flatbuffer.schema import OPAQUE, Schema, Table, layout
from mslite_train.formats.flatbuffer.writer import Writer

__all__ = ["OPAQUE", "ColumnReader", "Columns", "Reader", "Schema", "Table", "Writer", "layout"]
