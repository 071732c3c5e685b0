"""Decides what runs where. Pure: events in, commands out, and no clock, socket or thread."""

from sshmr.scheduler.transitions import Scheduler as Scheduler
