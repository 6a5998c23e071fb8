# A patch for your ClickHouse StatefulSet, in s3queue mode. A queue table that cannot reach Keeper while the server
# starts stays detached until the next restart, so hold the pod until Keeper serves requests.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: clickhouse
spec:
  template:
    spec:
      initContainers:
        - name: wait-for-keeper
          image: busybox:1.37
          env:
            - {name: KEEPER_HOST, value: clickhouse-keeper}
            - {name: KEEPER_PORT, value: "9181"}
          command:
            - sh
            - -c
            # `ruok` would answer before there is a quorum; `mntr` names a role only after.
            - |
              until echo mntr | nc -w 2 "$KEEPER_HOST" "$KEEPER_PORT" |
                  grep -Eq 'zk_server_state.(leader|follower|observer|standalone)'; do
                echo "Waiting for Keeper at $KEEPER_HOST:$KEEPER_PORT"
                sleep 2
              done
          resources:
            requests: {cpu: 10m, memory: 16Mi}
            limits: {memory: 32Mi}
          securityContext:
            runAsNonRoot: true
            runAsUser: 65534
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
