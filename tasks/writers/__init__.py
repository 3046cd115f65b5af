"""Results as tables that people open: CSV, TSV, Excel and Parquet."""
