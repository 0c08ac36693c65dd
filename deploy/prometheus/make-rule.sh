#!/bin/sh
# Write rule.yaml, which is alerts.yaml as prometheus-operator takes it. Kustomize can't nest a file.
set -eu
cd "$(dirname "$0")"
{
    cat <<END
# Made by make-rule.sh from alerts.yaml. Edit that.
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: queue-service
spec:
END
    sed -e '/^ *#/d' -e 's/^./  &/' alerts.yaml
} >rule.yaml
