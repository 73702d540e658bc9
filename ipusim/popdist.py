"""Graphcore's `popdist`, as it answers a program that was not started by `poprun`."""

__all__ = [
    "getInstanceIndex",
    "getNumInstances",
    "getNumIpusPerReplica",
    "getNumLocalReplicas",
    "getNumTotalReplicas",
    "getReplicaIndexOffset",
    "isPopdistEnvSet",
]


def isPopdistEnvSet() -> bool:
    return False


def getInstanceIndex() -> int:
    return 0


def getNumInstances() -> int:
    return 1


def getReplicaIndexOffset() -> int:
    return 0


def getNumLocalReplicas() -> int:
    return 1


def getNumTotalReplicas() -> int:
    return 1


def getNumIpusPerReplica() -> int:
    return 1
