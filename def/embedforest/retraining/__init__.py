"""Windows of data, the gate and promotion."""
