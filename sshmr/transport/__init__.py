"""Starts a command on a host and gives a byte stream to it."""

from sshmr.transport.channel import Channel, Endpoint
from sshmr.transport.connector import Connector

__all__ = ["Channel", "Connector", "Endpoint"]
