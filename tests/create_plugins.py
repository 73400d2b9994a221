"""Load the plugin library into a TensorRT package, create each plugin, and print the names that they give."""

import importlib
import sys
from pathlib import Path

import numpy as np

from reid_fast.runtime.backends.tensorrt.plugins import load_plugins

if __name__ == "__main__":
    trt = importlib.import_module(sys.argv[1])
    for _ in range(2):
        load_plugins(trt, Path(sys.argv[2]))
    channels = np.array([512], np.int32)
    fields = trt.PluginFieldCollection([trt.PluginField("channels", channels, trt.PluginFieldType.INT32)])
    for name in ("ReidMda", "ReidNca", "ReidResizeAdd", "ReidResizeConcat"):
        plugin = (
            trt.get_plugin_registry().get_creator(name, "1", "").create_plugin(name, fields, trt.TensorRTPhase.BUILD)
        )
        print(plugin.get_capability_interface(trt.PluginCapabilityType.CORE).plugin_name)
