"""What a run reports: the console line, metrics.jsonl, TensorBoard, and profiles."""
