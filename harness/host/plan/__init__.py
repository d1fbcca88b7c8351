"""Works out what fits: a probe measures, and pure arithmetic turns that and the budget into caps."""
