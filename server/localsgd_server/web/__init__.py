"""The coordinator's HTTP front: REST API, live feed, Prometheus metrics and the dashboard."""
