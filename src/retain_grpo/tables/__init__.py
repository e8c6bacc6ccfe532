"""Users' files in; rows, problems and verl's parquet out."""
