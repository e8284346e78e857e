"""All that speaks to Ray: connecting, sizing up the cluster, and the executor that runs stages on it."""
