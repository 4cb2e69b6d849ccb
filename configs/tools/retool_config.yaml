# Python in a SandboxFusion service, which you start. The model calls it as code_interpreter(code).
tools:
  - class_name: mindspeed_rl.tools.retool.ReTool
    config:
      sandbox_fusion_url: ${oc.env:SANDBOX_URL,"http://localhost:8080/run_code"}
      rate_limit: 128  # calls at once
      default_timeout: 30
      memory_limit_mb: 1024
