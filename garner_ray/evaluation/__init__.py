"""The paper's experiments: studies that run stages again with other settings, and the authors' data release."""
