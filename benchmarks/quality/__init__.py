"""The yardstick of docs/evaluation.md: 14 real tasks in nine places, scored beside an analyst's own models."""
