"""The schedulers. Each lays one kind of segment out over blocks, threads and lanes."""
