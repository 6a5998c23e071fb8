"""Where the recorder keeps the feed and its position: the archive or, with none, bronze."""
