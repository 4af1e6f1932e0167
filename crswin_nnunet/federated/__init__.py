"""Federated training: rounds, strategies, the agent, privacy and transports."""
