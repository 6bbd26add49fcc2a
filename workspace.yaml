load_from:
  - python_module:
      module_name: example_project.definitions
      working_directory: .
      location_name: example_project
