"""Datasets from CSV files, Parquet files and data frames, which pandas reads."""
