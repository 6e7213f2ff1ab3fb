"""The coordinator: round state machine, aggregation, store, and the gRPC and HTTP fronts."""
