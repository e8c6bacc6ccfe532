"""The benchmark `report`: the falls that the report finds, and what it costs on a large run."""
