# `scripts/docs` builds the site, and `scripts/lint` checks it.
site_name: queue-service
strict: true
use_directory_urls: false
exclude_docs: /tools/
hooks: [docs/tools/hooks.py]
theme:
  name: readthedocs
  highlightjs: false # It would be loaded from a CDN.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - Home: index.md
  - tutorial.md
  - glossary.md
  - How-to guides:
      - how-to/submit.md
      - how-to/stream.md
      - how-to/webhooks.md
      - how-to/run-a-file.md
      - how-to/run-a-dataframe.md
      - how-to/openai-sdk.md
      - how-to/anthropic-sdk.md
      - how-to/kafka.md
      - how-to/manage-requests.md
      - how-to/run-locally.md
      - how-to/configure.md
      - how-to/scale.md
      - how-to/teams.md
      - how-to/tenants.md
      - how-to/deploy.md
      - how-to/connect.md
      - how-to/monitor.md
      - how-to/upgrade.md
      - how-to/plan-capacity.md
  - Reference:
      - reference/settings.md
      - reference/commands.md
      - reference/routes.md
      - reference/requests.md
      - reference/python.md
      - reference/openai.md
      - reference/kafka.md
      - reference/tables.md
      - reference/templates.md
      - reference/engines.md
      - reference/rayllm.md
      - reference/telemetry.md
      - reference/alerts.md
      - reference/guarantees.md
      - reference/limits.md
      - reference/tested.md
  - Internals:
      - internals/architecture.md
      - internals/scheduling.md
      - internals/replicas.md
      - internals/fleet.md
      - internals/testing.md
      - internals/performance.md
  # These files are outside docs/. The hooks add them.
  - Examples:
      - repository/examples/table/README.md
      - repository/examples/topic/README.md
      - repository/examples/web_app/README.md
  - Project:
      - README: repository/README.md
      - repository/CONTRIBUTING.md
      - repository/CHANGELOG.md
