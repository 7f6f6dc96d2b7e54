load_from:
  - python_module:
      module_name: trimtab.pipelines.definitions
      location_name: trimtab
