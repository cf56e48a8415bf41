"""`SampleBatch`, its schema and its views."""
