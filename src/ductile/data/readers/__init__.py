"""From files to records, in each file format."""
