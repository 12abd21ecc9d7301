"""Darknet, Caffe and detection."""
