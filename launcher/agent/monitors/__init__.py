"""Watching an attempt for stalls, departures, blocked ports and slow ranks, and its ranks as they end."""
