"""Files, scraped metrics and logs, read into snapshots."""
