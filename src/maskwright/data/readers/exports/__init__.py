"""Turns the exports of annotation tools into ordinary records. Each tool's module says what its rows mean."""
