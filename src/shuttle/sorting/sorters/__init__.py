"""The two ways to hold a sorted run: entries for any records, bare words for integers."""
