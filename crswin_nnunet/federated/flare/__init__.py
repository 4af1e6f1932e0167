"""The round loop across machines, on NVIDIA FLARE.

FLARE provides the kits, mutual TLS, registration, streaming and the administrator's session. Its jobs are not used: a
restarted site cannot rejoin one, and a site that can run jobs can be sent code. Instead the loop runs in the server's
process, and each site calls the server for requests.
"""
