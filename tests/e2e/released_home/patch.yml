- id: providers
  optional: true
  config:
    gateway:
      api: chat
      base_url: http://127.0.0.1:34257/v1
      default_model: m
- id: model
  optional: true
  config:
    default: gateway/m
- id: todo
  optional: true
  disabled: true
- id: permissions
  optional: true
  config:
    deny:
    - bash(rm *)
    allow:
    - read
- id: prompt
  optional: true
  config:
    system: "Be brief.\n简短。"
