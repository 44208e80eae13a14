"""gRPC's health and reflection protocols, whose own packages would force the newest protobuf.

They are declared under package names of ours, so that they cannot clash with the standard files in
the same process. Their messages have the standard wire form.
"""
