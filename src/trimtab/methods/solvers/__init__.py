"""The numerical work of fitting probes, in torch, on any device. Import these modules late, since they import torch.

A solver takes the features of several layers at once. It fits a probe for each layer, penalty and set of targets.
"""
